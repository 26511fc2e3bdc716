//! The SIMD CPU backend of attn-kit.
