//! Internal to Kiln: hub downloads, safetensors, configs and quantizing.
