//! Internal to Kiln: the CPU backend.
