//! Run open models on the GPU or the CPU: load, generate and chat.
