//! Runs DeepSeek's sparse-attention models on your own machine.
