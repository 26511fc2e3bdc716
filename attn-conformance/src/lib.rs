//! The f64 reference, conformance suite and case files of attn-kit.
