//! The replica, through its driver, and the order of its modules.

mod common;
mod groups;
mod layers;
mod stored_format;
