#include "tests/kernels/gemm_reference.hpp"
#include "tests/kernels/promises.hpp"

namespace ht::test {
namespace {

struct GemmCase {
  const char* name;
  int64_t m, k, n;
};

constexpr GemmCase kCases[] = {
    {"one_element", 1, 1, 1},
    {"one_row", 1, 320, 1280},
    {"one_column", 50, 70, 1},
    {"whole_blocks", 192, 256, 64},
    {"one_past_the_row_block", 193, 17, 33},
    {"one_past_the_column_block", 13, 17, 385},
    {"one_past_the_depth_slice", 13, 257, 33},
    {"long_sums", 5, 20000, 19},
    {"no_rows", 0, 5, 7},
    {"no_columns", 5, 7, 0},
    {"no_depth_leaves_bias_and_residual", 5, 0, 7},
};

GemmInputs make_inputs(const GemmCase& c, ht_dtype dtype, ht_dtype c_dtype) {
  Random random(c.name);
  return {random.normal({c.m, c.k}, dtype), random.normal({c.k, c.n}, dtype),
          random.normal({c.n}, c_dtype), random.normal({c.m, c.n}, c_dtype)};
}

Array run_gemm(const GemmInputs& in, ht_dtype c_dtype, const Stream& stream, Layouts layouts = {},
               bool prefers_vendor = false) {
  const Tensor c(c_dtype, {in.a.shape[0], in.b.shape[1]}, layouts.next());
  kGemm.run({.a = Tensor(in.a, layouts.next()),
             .b = Tensor(in.b, layouts.next()),
             .bias = Tensor(in.bias, layouts.next()),
             .residual = Tensor(in.residual, layouts.next()),
             .c = c,
             .prefer_vendor = prefers_vendor ? 1 : 0},
            stream);
  return c.read();
}

HT_BACKEND_SUITE(Gemm);

TEST_P(Gemm, MatchesFp64) {
  for (const GemmCase& c : kCases)
    for_each_float([&](ht_dtype dtype) {
      const GemmInputs in = make_inputs(c, dtype, dtype);
      EXPECT_TRUE(is_close(run_gemm(in, dtype, stream), reference_gemm(in))) << c.name;
    });
}

TEST_P(Gemm, MatchesFp64ForRandomShapesLayoutsAndOptions) {
  for_each_seed(150, [&](Random& random) {
    const ht_dtype dtype = random.float_dtype();
    const ht_dtype c_dtype = random.same_or_fp32(dtype);
    GemmInputs in = make_inputs(
        {"random", random.between(1, 40), random.between(1, 70), random.between(1, 140)}, dtype,
        c_dtype);
    if (random.coin()) in.bias = {};
    if (random.coin()) in.residual = {};
    EXPECT_TRUE(is_close(run_gemm(in, c_dtype, stream, mixed_layouts(random)), reference_gemm(in)));
  });
}

TEST_P(Gemm, VendorsMatchesFp64) {
  const auto expect_matches = [&](const GemmCase& c, Random& random) {
    const ht_dtype dtype = random.float_dtype(), c_dtype = random.same_or_fp32(dtype);
    GemmInputs in = make_inputs(c, dtype, c_dtype);
    if (random.coin()) in.bias = {};
    if (random.coin()) in.residual = {};
    for (const Layouts layouts : {Layouts(), mixed_layouts(random)})
      EXPECT_TRUE(is_close(run_gemm(in, c_dtype, stream, layouts, true), reference_gemm(in)))
          << c.name;
  };
  Random for_cases(1);
  for (const GemmCase& c : kCases) expect_matches(c, for_cases);
  for_each_seed(100, [&](Random& random) {
    expect_matches({"random", random.between(1, 40), random.between(1, 700), random.between(1, 40)},
                   random);
  });
}

TEST_P(Gemm, LongSumsIntoFp32) {
  for_each_float([&](ht_dtype dtype) {
    const GemmInputs in = make_inputs({"weight_gradient", 20, 2100, 30}, dtype, HT_FLOAT32);
    expect_samples_equal_alone({{"c", run_gemm(in, HT_FLOAT32, stream).sliced(0, 0, 2)}}, {"c"},
                               [&](int64_t row) {
                                 const GemmInputs alone{in.a.sliced(0, row, 1), in.b, in.bias,
                                                        in.residual.sliced(0, row, 1)};
                                 const Array c = run_gemm(alone, HT_FLOAT32, stream);
                                 EXPECT_TRUE(is_close(c, reference_gemm(alone)));
                                 return Results{{"c", c}};
                               });
  });
}

HT_GPU_SUITE(VendorGemm);

// The real one does for some shapes, so the simulator's double must.
TEST_P(VendorGemm, IsRepeatableButMayDependOnTheRowCount) {
  auto info = sized(ht_gpu_info{});
  check(ht_gpu_describe(0, &info));
  if (info.cublaslt_version == 0) GTEST_SKIP() << "cuBLASLt is absent";
  const GemmInputs in = make_inputs({"rows", 1024, 1280, 64}, HT_FLOAT32, HT_FLOAT32);
  const GemmInputs alone{in.a.sliced(0, 0, 1), in.b, in.bias, in.residual.sliced(0, 0, 1)};
  const auto run = [&](const GemmInputs& rows) {
    return run_gemm(rows, HT_FLOAT32, stream, {}, true);
  };
  EXPECT_TRUE(has_same_bits(run(alone), run(alone)));
  if (is_simulated(backend().device)) {
    EXPECT_FALSE(has_same_bits(run(alone), run(in).sliced(0, 0, 1)));
  }
}

TEST_P(Gemm, AccumulatesInPlace) {
  for_each_float([&](ht_dtype dtype) {
    const GemmInputs in = make_inputs({"in_place", 21, 300, 70}, dtype, dtype);
    const Tensor c(in.residual);
    kGemm.run(
        {.a = Tensor(in.a), .b = Tensor(in.b), .bias = Tensor(in.bias), .residual = c, .c = c},
        stream);
    EXPECT_TRUE(has_same_bits(c.read(), run_gemm(in, dtype, stream)));
  });
}

TEST_P(Gemm, BitsIgnoreThreadsAndLayout) {
  for_each_float([&](ht_dtype dtype) {
    for (const GemmCase& c : {GemmCase{"tall", 400, 260, 35}, {"wide", 9, 260, 400}}) {
      const GemmInputs in = make_inputs(c, dtype, dtype);
      expect_bits_ignore_threads_and_layout(backend(), [&](const Stream& on, Layouts layouts) {
        return Results{{c.name, run_gemm(in, dtype, on, layouts)}};
      });
    }
  });
}

TEST_P(Gemm, RowInABatchEqualsThatRowAlone) {
  const GemmInputs in = make_inputs({"rows", 29, 300, 70}, HT_FLOAT32, HT_FLOAT32);
  expect_samples_equal_alone({{"c", run_gemm(in, HT_FLOAT32, stream)}}, {"c"}, [&](int64_t row) {
    const GemmInputs alone{in.a.sliced(0, row, 1), in.b, in.bias, in.residual.sliced(0, row, 1)};
    return Results{{"c", run_gemm(alone, HT_FLOAT32, stream)}};
  });
}

TEST_P(Gemm, RefusesOperandsThatDoNotFit) {
  const Tensor a(HT_FLOAT32, {3, 4});
  const Tensor b(HT_FLOAT32, {4, 5});
  const Tensor c(HT_FLOAT32, {3, 5});
  const auto attempt = [&](ht_gemm_args args) { return kGemm.attempt(args, stream); };
  EXPECT_TRUE(refused(attempt({.a = a, .b = b.transposed(0, 1), .c = c}),
                      {"ht_gemm", "a is [3,4]", "b is [5,4]"}));
  EXPECT_TRUE(refused(attempt({.a = a, .b = b, .c = c.sliced(0, 0, 2)}), {"c is [2,5]", "[3,5]"}));
  EXPECT_TRUE(refused(attempt({.a = a, .b = b, .bias = Tensor(HT_FLOAT32, {3}), .c = c}),
                      {"bias is [3]", "[5]"}));
  EXPECT_TRUE(
      refused(attempt({.a = a, .b = Tensor(HT_FLOAT16, {4, 5}), .c = c}), {"b is fp16", "fp32"}));
  EXPECT_TRUE(refused(attempt({.a = a, .b = b, .residual = Tensor(HT_BFLOAT16, {3, 5}), .c = c}),
                      {"residual is bf16", "fp32"}));
  EXPECT_TRUE(refused(attempt({.a = c.sliced(1, 0, 4), .b = b, .c = c}), {"c overlaps a"}));
  EXPECT_TRUE(c.is_untouched());
}

}  // namespace
}  // namespace ht::test
