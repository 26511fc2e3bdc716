//! The CUDA backend of attn-kit: kernels compiled at run time, no toolkit needed to build.
