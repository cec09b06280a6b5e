format: fedra.capabilities/1
backend: xla
versions: {jax: 0.10.2, jaxlib: 0.10.2, tensorflow: 2.22.0}
blocked: []
unprobed: {}
aliases:
  T0: [int8, int32, int64, float16, float32, float64]
  T1: [int8, int32, int64, float16, float32, float64, complex64]
  T2: [bool, int8, int32, int64, float16, float32, float64]
  T3: [float16, float32, float64, complex64]
  T4: [float16, float32, float64]
  T5: [int32, int64, float16, float32, float64, complex64]
  T6: [bool, int8, int32, int64, float16, float32, float64, complex64]
  T7: [int32, float16, float32, float64]
  T8: [int32, int64]
ops:
  Abs: {works: [{T: T0}]}
  AddN: {works: [{T: T1}]}
  AddV2: {works: [{T: T1}]}
  ArgMax: {works: [{T: T2}]}
  ArgMin: {works: [{T: T2}]}
  Atan: {works: [{T: T3}]}
  AvgPool: {works: [{T: T4}]}
  BatchMatMulV2: {works: [{T: T5}]}
  BiasAdd: {works: [{T: T1}]}
  BiasAddGrad: {works: [{T: T1}]}
  BroadcastTo: {works: [{T: T6}]}
  Cast: {works: [{DstT: T6, SrcT: T6}]}
  Ceil: {works: [{T: T4}]}
  ConcatV2: {works: [{T: T6}]}
  Conv2D: {works: [{T: T7}]}
  Conv2DBackpropFilter: {works: [{T: T4}]}
  Conv2DBackpropInput: {works: [{T: T7}]}
  Cos: {works: [{T: T3}]}
  Cumsum: {works: [{T: T5}], fails: [{T: int8}]}
  DepthwiseConv2dNative: {works: [{T: T4}]}
  DivNoNan: {works: [{T: T3}]}
  Elu: {works: [{T: T4}]}
  Equal: {works: [{T: T6}]}
  Erf: {works: [{T: T4}]}
  Exp: {works: [{T: T3}]}
  ExpandDims: {works: [{T: T6}]}
  Fill: {works: [{T: T6}]}
  Floor: {works: [{T: T4}]}
  FloorDiv: {works: [{T: T0}]}
  FloorMod: {works: [{T: T0}]}
  GatherV2: {works: [{Tindices: T8, Tparams: T6}]}
  Greater: {works: [{T: T0}]}
  GreaterEqual: {works: [{T: T0}]}
  Identity: {works: [{T: T6}]}
  IsFinite: {works: [{T: T4}]}
  IsNan: {works: [{T: T4}]}
  LeakyRelu: {works: [{T: T4}]}
  Less: {works: [{T: T0}]}
  LessEqual: {works: [{T: T0}]}
  Log: {works: [{T: T3}]}
  Log1p: {works: [{T: T3}]}
  LogSoftmax: {works: [{T: T4}]}
  MatMul: {works: [{T: T5}]}
  Max: {works: [{T: T0}]}
  MaxPool: {works: [{T: T0}]}
  MaxPoolGrad: {works: [{T: T0}]}
  Maximum: {works: [{T: T0}]}
  Mean: {works: [{T: T1}]}
  Min: {works: [{T: T0}]}
  Minimum: {works: [{T: T0}]}
  Mul: {works: [{T: T1}]}
  Neg: {works: [{T: T1}]}
  NotEqual: {works: [{T: T6}]}
  OneHot: {works: [{T: T6, TI: T8}]}
  OnesLike: {works: [{T: T6}]}
  Pack: {works: [{T: T6}]}
  Pad: {works: [{T: T6}]}
  Pow: {works: [{T: T1}]}
  Prod: {works: [{T: T1}]}
  RealDiv: {works: [{T: T3}]}
  Reciprocal: {works: [{T: T3}]}
  Relu: {works: [{T: T0}]}
  Relu6: {works: [{T: T0}]}
  ReluGrad: {works: [{T: T0}]}
  Reshape: {works: [{T: T6}]}
  ReverseV2: {works: [{T: T6}]}
  Round: {works: [{T: T4}], fails: [{T: T8}]}
  Rsqrt: {works: [{T: T3}]}
  SelectV2: {works: [{T: T6}]}
  Selu: {works: [{T: T4}]}
  Sigmoid: {works: [{T: T3}]}
  SigmoidGrad: {works: [{T: T3}]}
  Sign: {works: [{T: T1}]}
  Sin: {works: [{T: T3}]}
  Slice: {works: [{T: T6}]}
  Softmax: {works: [{T: T4}]}
  Softplus: {works: [{T: T4}]}
  SparseSoftmaxCrossEntropyWithLogits: {works: [{T: T4, Tlabels: T8}]}
  Split: {works: [{T: T6}]}
  Sqrt: {works: [{T: T3}]}
  Square: {works: [{T: T1}]}
  SquaredDifference: {works: [{T: T5}]}
  Squeeze: {works: [{T: T6}]}
  StridedSlice: {works: [{T: T6}]}
  Sub: {works: [{T: T1}]}
  Sum: {works: [{T: T1}]}
  Tanh: {works: [{T: T3}]}
  TanhGrad: {works: [{T: T3}]}
  Tile: {works: [{T: T6}]}
  TopKV2: {works: [{T: T0}]}
  Transpose: {works: [{T: T6}]}
  Unpack: {works: [{T: T6}]}
  UnsortedSegmentSum: {works: [{T: T1, Tindices: T8}]}
  ZerosLike: {works: [{T: T6}]}
