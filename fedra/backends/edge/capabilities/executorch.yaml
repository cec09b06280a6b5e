format: fedra.capabilities/1
backend: executorch
versions: {executorch: 1.4.1, torch: 2.13.0+cpu}
blocked: []
unprobed: {}
aliases:
  T0: [float16, float32, float64]
  T1: [int32, int64, float16, float32, float64]
  T2: [bool, int32, int64, float16, float32, float64]
  T3: [bool, int32, int64, float16, float32]
ops:
  'aten::_softmax': {works: [{T: T0}]}
  'aten::abs': {works: [{T: T1}]}
  'aten::add': {works: [{T: T2}]}
  'aten::addmm': {works: [{T: T1}]}
  'aten::argmax': {works: [{T: T1}]}
  'aten::cat': {works: [{T: T2}]}
  'aten::convolution': {works: [{T: T1}]}
  'aten::div': {works: [{T: T0}]}
  'aten::exp': {works: [{T: T2}]}
  'aten::log': {works: [{T: T2}]}
  'aten::max_pool2d_with_indices': {works: [{T: T1}]}
  'aten::maximum': {works: [{T: T2}]}
  'aten::mean': {works: [{T: T0}]}
  'aten::mm': {works: [{T: T1}]}
  'aten::mul': {works: [{T: T2}]}
  'aten::neg': {works: [{T: T1}]}
  'aten::permute_copy': {works: [{T: T2}]}
  'aten::relu': {works: [{T: T1}]}
  'aten::sigmoid': {works: [{T: T2}]}
  'aten::sqrt': {works: [{T: T2}]}
  'aten::sub': {works: [{T: T1}]}
  'aten::sum': {works: [{T: T3}], wrong: [{T: float64}]}
  'aten::tanh': {works: [{T: T2}]}
