//! attn-kit
