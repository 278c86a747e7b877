//! A report as a web page. The page asks for parts by name; a file embeds those that fit, and a server makes any.
//!
//! These modules serve the other crates of this workspace and are not a stable interface.

mod diagnosis;
mod file;
mod heat;
mod links;
mod opened;
mod outline;
mod overview;
mod page;
mod panel;
mod server;
mod site;
mod table;
mod weights;

pub use diagnosis::{Diagnosis, html_without_dumps};
pub use file::html;
pub use server::Server;
pub use site::{Site, Study};
