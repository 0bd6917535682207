#include <tff/launch.h>

#include <algorithm>

tff::Tensor Add(tff::TensorView left, tff::TensorView right) {
  TVM_FFI_CHECK(left.IsContiguous() && right.IsContiguous() &&
                    std::ranges::equal(left.shape(), right.shape()),
                ValueError)
      << "expected two contiguous tensors of one shape";
  tff::Tensor sum = tff::EmptyLike(left);
  const int64_t count = left.numel();
  TFF_KERNEL(sum_kernel)
      .Launch({tff::CeilDiv(count, 1024)}, left, right, sum, count, tff::Named("BLOCK", 1024));
  return sum;
}

TFF_HOST(Add);
