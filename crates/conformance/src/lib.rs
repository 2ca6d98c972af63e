//! Internal to Kiln: the op cases that every backend must pass.
