//! Internal to Kiln: the scheduler, the cache manager, sampling and the loop.
