//! Each model family as a plan of operations.
