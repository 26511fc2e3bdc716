// Thin wrappers of sm_90's barriers, bulk copies and warpgroup products.

struct alignas(64) TensorMap { u64 opaque[16]; };

struct Barrier {
    u64 state;

    DEVICE void initialise(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(this)), "r"(arrivals));
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(this)) : "memory");
    }

    // One arrival for the whole warp, with no branch.
    DEVICE void arrive_as_warp() {
        asm volatile("{ .reg .pred first; elect.sync _|first, 0xffffffff;"
                     "@first mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                     :: "r"(shared_address(this)) : "memory");
    }

    // Arrives, and keeps the phase open until copies have delivered this many bytes.
    DEVICE void expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(shared_address(this)), "r"(bytes) : "memory");
    }

    DEVICE void wait(u32 parity) {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                     "@!done bra again; }" :: "r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// One side's place in a ring of `N` buffers.
template <int N> struct Turn {
    u32 count = 0;

    DEVICE int stage() const { return count % N; }
    DEVICE u32 parity() const { return count / N & 1; }
    DEVICE void advance() { count = (N & (N - 1)) && count == 2 * N - 1 ? 0 : count + 1; }
};

// The barriers of a ring, which one thread fills and others read.
template <int N> struct Ring {
    Barrier full[N], empty[N];

    DEVICE void initialise(int readers) {
        for (int stage = 0; stage < N; ++stage) {
            full[stage].initialise(1);
            empty[stage].initialise(readers);
        }
    }

    // Waits for the readers to leave a buffer, and gives the barrier that announces its next contents.
    DEVICE Barrier& claim(Turn<N> turn) {
        empty[turn.stage()].wait(turn.parity() ^ 1);
        return full[turn.stage()];
    }

    // `never` is false. It only makes the wait come after what it was computed from.
    DEVICE void await(Turn<N> turn, bool never = false) { full[turn.stage()].wait(turn.parity() ^ never); }

    DEVICE void release(Turn<N>& turn) {
        empty[turn.stage()].arrive_as_warp();
        turn.advance();
    }

    // For a buffer that each thread read by itself.
    DEVICE void release_as_thread(Turn<N>& turn) {
        empty[turn.stage()].arrive();
        turn.advance();
    }
};

DEVICE void copy_box(void* target, const TensorMap& map, Barrier& barrier, int feature, int head,
                     int position, int batch) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4, %5, %6}], [%2];"
                 :: "r"(shared_address(target)), "l"(&map), "r"(shared_address(&barrier)),
                    "r"(feature), "r"(head), "r"(position), "r"(batch) : "memory");
}

DEVICE void copy_bytes(void* target, const void* source, Barrier& barrier, int bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %3, [%2];"
                 :: "r"(shared_address(target)), "l"(source), "r"(shared_address(&barrier)), "r"(bytes)
                 : "memory");
}

// Orders ordinary accesses to shared memory before those of the copy engine and the tensor cores.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A tile is boxes of 128-byte swizzled rows, one after another.
constexpr int BOX_FEATURES = 128 / sizeof(Input);
constexpr int HEAD_BOXES = ceil_div(HEAD_SIZE, BOX_FEATURES);
constexpr int VALUE_BOXES = ceil_div(VALUE_SIZE, BOX_FEATURES);

template <int BOXES, int BOX_BYTES>
DEVICE void copy_tile(char* target, const TensorMap& map, Barrier& barrier, int head, int position, int batch) {
    barrier.expect(BOXES * BOX_BYTES);
    UNROLL for (int box = 0; box < BOXES; ++box) {
        copy_box(target + box * BOX_BYTES, map, barrier, box * BOX_FEATURES, head, position, batch);
    }
}

// Rows past a sequence's end may hold NaN, which a weight of 0 would not cancel. One warp calls this.
template <int BOXES> DEVICE void clear_rows_from(char* tile, int first_row) {
    for (int box = 0; box < BOXES; ++box) {
        uint4* chunks = reinterpret_cast<uint4*>(tile + box * 128 * KEYS);
#pragma unroll 1
        for (int chunk = 8 * first_row + lane(); chunk < 8 * KEYS; chunk += 32) chunks[chunk] = {0, 0, 0, 0};
    }
    fence_async_proxy();
    __syncwarp();
}

// The low word of a matrix descriptor. The high word is always that of 128-byte swizzled rows.
DEVICE u32 describe(const void* matrix, int leading_bytes) {
    return shared_address(matrix) >> 4 | leading_bytes >> 4 << 16;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Stops the compiler from moving a use of these registers across a product's start or end.
template <int N> DEVICE void pin(float (&values)[N]) {
    UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i]) :: "memory");
}

template <int N> DEVICE void pin(u32 (&words)[N][4]) {
    UNROLL for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+r"(words[i / 4][i % 4]) :: "memory");
}
