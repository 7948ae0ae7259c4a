//! The binary and the library, as users meet them.

mod agreement;
mod commands;
mod doctor;
mod drafts;
mod fallback;
mod files;
mod fixtures;
mod library;
mod memory;
mod paging;
mod refusals;
mod smollm;
mod terminal;
mod tiny_models;
