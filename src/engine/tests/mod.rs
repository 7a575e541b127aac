mod execution;
mod fixture;
mod jobs;
mod ranks;
