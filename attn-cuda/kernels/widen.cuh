// Widens 8-bit codes to pairs of 16-bit floats. Every code has an exact f16 and bf16.

// a * b + c, for pairs.
template <class T> DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
    if constexpr (SAME<T, f16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// Bytes `LOW` and `HIGH` of a word of `Code`s, as a pair of `T`s.
template <class T, class Code, int LOW, int HIGH> DEVICE u32 widen_pair(u32 word) {
    constexpr u32 TO_LOW_BYTES = 0x4040 | HIGH << 8 | LOW;
    if constexpr (SAME<Code, i8> && SAME<T, f16>) {
        // Under 0x64, a byte reads as 1024 more.
        return fma_pair<T>(__byte_perm(word ^ 0x80808080, 0x64, TO_LOW_BYTES), 0x3c003c00, 0xe480e480);
    } else if constexpr (SAME<Code, i8>) {
        // Under 0x43, seven bits read as 128 more, and the sign bit alone as 128 or 256.
        const u32 bytes = __byte_perm(word, 0x43, TO_LOW_BYTES);
        return fma_pair<T>(bytes & 0xff80ff80, 0xbf80bf80, bytes & 0xff7fff7f);
    } else {
#if __CUDA_ARCH__ >= 890
        u32 halves;
        const unsigned short codes = HIGH == LOW + 1 ? word >> 8 * LOW : __byte_perm(word, 0, HIGH << 4 | LOW);
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
#else
        // In an f16's place, the bits read 2^8 too small. Only a NaN's carry into the exponent's top bit.
        const u32 bytes = __byte_perm(word, 0, TO_LOW_BYTES), size = (bytes & 0x007f007f) << 7;
        const u32 small = (bytes << 8 & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
        const u32 halves = fma_pair<f16>(small, 0x5c005c00, 0x80008000);
#endif
        if constexpr (SAME<T, f16>) return halves;
        const auto wide = [&](int shift) { return __float_as_uint(widen(f16{(unsigned short)(halves >> shift)})); };
        return __byte_perm(wide(0), wide(16), 0x7632);
    }
}
