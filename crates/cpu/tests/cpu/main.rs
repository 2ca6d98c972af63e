mod conformance;
mod identity;
mod network;
mod resources;
mod transfers;
