// Writes the elements of an aligned chunk whose bits are set in `inside`, and touches no others.
fn mendPORT(at: u32, values: array<VALUE, WIDTH>, inside: u32) {
    let words = packPORT(values);
    if (inside == (1u << WIDTH) - 1u) {
        putPORT(at, words);
        return;
    }
    let first = at / WIDTH * 4u;
    for (var i = 0u; i < 4; i++) { // unroll
        let own = ((1u << (WIDTH / 4u)) - 1u) << (i * WIDTH / 4u);
        if ((inside & own) == own) { atomicStore(&WORDS[first + i], words[i]); }
    }
    // Another row may write the other half of these words meanwhile. The order makes no difference.
    var halved = select(0u, (inside ^ (inside >> 1u)) & 0x55u, WIDTH == 8u);
    for (; halved != 0u; halved &= halved - 1u) {
        let e = firstTrailingBit(halved);
        let mask = select(0xffff0000u, 0xffffu, ((inside >> e) & 1u) == 1u);
        let word = pick(vec4(words[0], words[1], words[2], words[3]), e / 2u);
        atomicAnd(&WORDS[first + e / 2u], ~mask);
        atomicOr(&WORDS[first + e / 2u], word & mask);
    }
}
