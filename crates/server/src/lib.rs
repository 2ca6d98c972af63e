//! Internal to Kiln: the HTTP APIs.
