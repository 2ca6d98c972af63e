mod builder;
mod pick;
mod turbo;
mod weights;
