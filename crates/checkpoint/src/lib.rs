//! Model files to named tensors and settings.
