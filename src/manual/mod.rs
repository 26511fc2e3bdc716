//! Keeps the README and the pages under docs/ true.

#[cfg(doctest)]
mod samples;
#[cfg(test)]
mod tests;
