// Copies rows into the padded shared memory that `mma_products.cuh` reads.

constexpr int THREADS = 32 * WARPS;

// Eight threads copy one row.
[[maybe_unused]] constexpr int ROWS_AT_ONCE = THREADS / 8;

// Starts a copy of 16 bytes, or of zeros.
DEVICE void copy_chunk(void* target, const void* source, bool is_read) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"(shared_address(target)), "l"(source), "r"(is_read ? 16 : 0) : "memory");
}

// Starts a copy of a float, or of 0.
DEVICE void copy_word(u32 target, const float* source, bool is_read) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" :: "r"(target), "l"(source), "r"(is_read ? 4 : 0) : "memory");
}

// Copies this thread's part of a row, with zeros for the padding and for a row that does not exist.
// 8-bit codes are widened to `Wide`.
template <int SIZE, int PITCH, class Wide = Weight, class T>
DEVICE void copy_row(char* target, const T* source, i64 stride, bool exists) {
    constexpr int CHUNKS = PITCH / 16 - 1;
    if constexpr (IS_VECTORISED && sizeof(T) > 1) {
        UNROLL for (int first = 0; first < CHUNKS; first += 8) {
            const int chunk = first + threadIdx.x % 8;
            if (first + 8 > CHUNKS && chunk >= CHUNKS) continue;
            const bool is_read = exists && ((first + 8) * CHUNK <= SIZE || chunk * CHUNK < SIZE);
            copy_chunk(target + 16 * chunk, source + chunk * CHUNK, is_read);
        }
    } else if constexpr (IS_VECTORISED && sizeof(Wide) == 2) {
        UNROLL for (int first = 0; first < CHUNKS; first += 8) {
            const int chunk = first + threadIdx.x % 8;
            uint2 words{0, 0};
            if (exists && chunk * CHUNK < SIZE) words = __ldg(reinterpret_cast<const uint2*>(source) + chunk);
            if (chunk >= CHUNKS) continue;
            reinterpret_cast<uint4*>(target)[chunk] = {widen_pair<Wide, T, 0, 1>(words.x), widen_pair<Wide, T, 2, 3>(words.x),
                                                       widen_pair<Wide, T, 0, 1>(words.y), widen_pair<Wide, T, 2, 3>(words.y)};
        }
    } else {
#pragma unroll 4
        for (int feature = threadIdx.x % 8; feature < CHUNKS * CHUNK; feature += 8) {
            const T element = exists && feature < SIZE ? source[feature * stride] : T{};
            if constexpr (sizeof(T) == 1) reinterpret_cast<Wide*>(target)[feature] = narrow<Wide>(widen(element));
            else reinterpret_cast<T*>(target)[feature] = element;
        }
    }
}

template <int N, int SIZE, int PITCH>
DEVICE void copy_tile(char* target, const Input* source, const Tensor& tensor, int tile_key, int kv_len) {
    const int key = threadIdx.x / 8;
    source += (tile_key + key) * tensor.stride[2];
    constexpr int UNROLLED_ROWS = IS_VECTORISED ? N : 1;
#pragma unroll UNROLLED_ROWS
    for (int first = 0; first < N; first += ROWS_AT_ONCE) {
        if (N % ROWS_AT_ONCE != 0 && first + key >= N) continue;
        const bool exists = first < kv_len - tile_key - key;
        copy_row<SIZE, PITCH>(target + (first + key) * PITCH, source, tensor.stride[3], exists);
        source += ROWS_AT_ONCE * tensor.stride[2];
    }
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for tile `step`, and starts the copy of a later one into the stage that the barrier frees.
template <class Copy> DEVICE void await_step(int step, const Copy& copy_step) {
    if (STAGES == 1) {
        __syncthreads();
        copy_step(step);
    }
    asm volatile("cp.async.wait_group %0;" :: "n"(STAGES > 1 ? STAGES - 2 : 0) : "memory");
    __syncthreads();
    if (STAGES > 1) copy_step(step + STAGES - 1);
}

// An item with no tiles still has its own rows in flight.
DEVICE void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
