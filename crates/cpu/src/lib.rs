//! The tuned CPU back end.
