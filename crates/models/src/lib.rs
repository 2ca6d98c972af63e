//! Internal to Kiln: the model families.
