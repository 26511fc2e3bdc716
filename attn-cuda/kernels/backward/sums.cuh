// The gradients that many rows add to: the sinks', and those of the tensors that a score reads.

// How a launch adds to a tensor's gradient. Floats added in any order can round differently, so a
// deterministic plan first finds each element's largest term, and then adds integers scaled to it.
enum Summing { AS_FLOATS, FIND_LARGEST, AS_INTEGERS };

// The power of two that brings an element's largest term to between 2^29 and 2^30.
DEVICE double integer_scale(u32 largest) { return __longlong_as_double(i64(1023 + 156 - (largest >> 23)) << 52); }

DEVICE void add_term(const Gradients& g, i64 element, float term) {
    if (g.summing == AS_FLOATS) {
        atomicAdd(static_cast<double*>(g.sums) + element, double(term));
    } else if (g.summing == FIND_LARGEST) {
        atomicMax(g.largest + element, __float_as_uint(fabsf(term)));
    } else {
        const i64 scaled = __double2ll_rn(term * integer_scale(g.largest[element]));
        atomicAdd(static_cast<u64*>(g.sums) + element, u64(scaled));
    }
}

// This mirrors `backward/arguments.rs`.
struct Summed {
    Tensor target;
    i64 shape[4];
    i64 first_element;
    int type, padding;

    DEVICE void write(i64 offset, float value) const {
        if (type == 0) static_cast<float*>(target.data)[offset] = value;
        else if (type == 1) static_cast<f16*>(target.data)[offset] = narrow<f16>(value);
        else static_cast<bf16*>(target.data)[offset] = narrow<bf16>(value);
    }
};

constexpr int SUM_THREADS = 256;

extern "C" __global__ void __launch_bounds__(SUM_THREADS) write_sums(const Gradients g, const Summed summed) {
    const i64 count = summed.shape[0] * summed.shape[1] * summed.shape[2] * summed.shape[3];
    for (i64 n = i64(blockIdx.x) * SUM_THREADS + threadIdx.x; n < count; n += i64(gridDim.x) * SUM_THREADS) {
        const i64 element = summed.first_element + n;
        double sum = static_cast<double*>(g.sums)[element];
        if (g.summing == AS_INTEGERS) {
            const u32 largest = g.largest[element];
            const bool is_finite = largest < __float_as_uint(INF);
            sum = is_finite ? static_cast<i64*>(g.sums)[element] / integer_scale(largest) : INF - INF;
        }
        i64 offset = 0, rest = n;
        for (int axis = 3; axis >= 0; rest /= summed.shape[axis--]) {
            offset += rest % summed.shape[axis] * summed.target.stride[axis];
        }
        summed.write(offset, sum);
    }
}

// One block adds up one head's rows, in a fixed order. The shape is that of the rows.
extern "C" __global__ void __launch_bounds__(SUM_THREADS) sum_sinks(const Gradients g, const Summed summed) {
    __shared__ double sums[SUM_THREADS];
    const i64 positions = summed.shape[2];
    double sum = 0.0;
    for (i64 n = threadIdx.x; n < summed.shape[0] * positions; n += SUM_THREADS) {
        sum += g.terms.at<RowTerms>(n / positions, blockIdx.x, n % positions)->d_sink;
    }
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x > 0) return;
    for (int other = 1; other < SUM_THREADS; ++other) sum += sums[other];
    summed.write(blockIdx.x * summed.target.stride[1], sum);
}
