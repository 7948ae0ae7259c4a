//! Sequences, batches and generation, in token ids.
