//! Internal to Kiln: the GPU backend, on wgpu.
