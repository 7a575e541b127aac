mod execution;
mod fixture;
mod ranks;
