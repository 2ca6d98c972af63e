mod conformance;
mod identity;
mod network;
