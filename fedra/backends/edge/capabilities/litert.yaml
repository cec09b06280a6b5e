format: fedra.capabilities/1
backend: litert
versions: {ai-edge-litert: 2.4.1, tensorflow: 2.22.0}
blocked: []
unprobed: {}
aliases:
  T0: [int32, float32]
  T1: [int8, int64, float16, float64]
  T2: [int32, int64, float16, float32]
  T3: [int8, float64, complex64]
  T4: [bool, int8, int32, float32]
  T5: [int64, float16, float64]
  T6: [float16, float32, float64, complex64]
  T7: [float16, float64]
  T8: [float16, float32]
  T9: [int32, int64, float64, complex64]
  T10: [int8, int32, int64, float16, float64, complex64]
  T11: [bool, int8, int32, int64, float32, complex64]
  T12: [bool, int8, int32, int64, float16, float32, float64, complex64]
  T13: [bool, int8, int32, int64, float16, float32]
  T14: [float64, complex64]
  T15: [int32, float16, float64]
  T16: [float16, float32, float64]
  T17: [int32, int64, float32]
  T18: [int8, float16, float64, complex64]
  T19: [float16, float64, complex64]
  T20: [bool, int32, int64, float32]
  T21: [bool, int8, int32, int64, float16, float32, complex64]
  T22: [int8, int32, float32]
  T23: [int8, int32, int64, float32]
  T24: [int32, int64]
  T25: [bool, int8, int32, int64, float32]
  T26: [int8, float16, float64]
  T27: [int8, float64]
  T28: [int8, int32, int64, float16, float64]
  T29: [int8, int32, int64, float16, float32, float64]
  T30: [int32, int64, float16, float32, complex64]
  T31: [int8, int64, float16, float64, complex64]
  T32: [int32, int64, float16, float64]
  T33: [int32, float32, float64]
  T34: [int8, int64, float16, complex64]
  T35: [bool, int64, float16, float64, complex64]
  T36: [bool, int8, int32, float16, float32]
  T37: [int64, float64, complex64]
ops:
  Abs: {works: [{T: T0}], fails: [{T: T1}]}
  AddN: {works: [{T: T2}], fails: [{T: T3}]}
  AddV2: {works: [{T: T2}], fails: [{T: T3}]}
  ArgMax: {works: [{T: T4}], fails: [{T: T5}]}
  ArgMin: {works: [{T: T4}], fails: [{T: T5}]}
  Atan: {fails: [{T: T6}]}
  AvgPool: {works: [{T: float32}], fails: [{T: T7}]}
  BatchMatMulV2: {works: [{T: T8}], fails: [{T: T9}]}
  BiasAdd: {works: [{T: float32}], fails: [{T: T10}]}
  BiasAddGrad: {works: [{T: T2}], fails: [{T: T3}]}
  BroadcastTo: {works: [{T: T11}], fails: [{T: T7}]}
  Cast: {works: [{DstT: T12, SrcT: T12}]}
  Ceil: {works: [{T: float32}], fails: [{T: T7}]}
  ConcatV2: {works: [{T: T13}], fails: [{T: T14}]}
  Conv2D: {works: [{T: float32}], fails: [{T: T15}]}
  Conv2DBackpropFilter: {fails: [{T: T16}]}
  Conv2DBackpropInput: {works: [{T: float32}], fails: [{T: T15}]}
  Cos: {works: [{T: T8}], fails: [{T: T14}]}
  Cumsum: {works: [{T: T17}], fails: [{T: T18}]}
  DepthwiseConv2dNative: {works: [{T: float32}], fails: [{T: T7}]}
  DivNoNan: {works: [{T: float32}], fails: [{T: T19}]}
  Elu: {works: [{T: float32}], fails: [{T: T7}]}
  Equal: {works: [{T: T20}], fails: [{T: T18}]}
  Erf: {fails: [{T: T16}]}
  Exp: {works: [{T: T8}], fails: [{T: T14}]}
  ExpandDims: {works: [{T: T12}]}
  Fill: {works: [{T: T21}], fails: [{T: float64}]}
  Floor: {works: [{T: float32}], fails: [{T: T7}]}
  FloorDiv: {works: [{T: T22}], fails: [{T: T5}]}
  FloorMod: {works: [{T: T23}], fails: [{T: T7}]}
  GatherV2: {works: [{Tindices: T24, Tparams: T25}], fails: [{Tindices: T24, Tparams: T19}]}
  Greater: {works: [{T: T17}], fails: [{T: T26}]}
  GreaterEqual: {works: [{T: T17}], fails: [{T: T26}]}
  Identity: {works: [{T: T12}]}
  IsFinite: {works: [{T: float32}], fails: [{T: T7}]}
  IsNan: {works: [{T: float32}], fails: [{T: T7}]}
  LeakyRelu: {works: [{T: float32}], fails: [{T: T7}]}
  Less: {works: [{T: T17}], fails: [{T: T26}]}
  LessEqual: {works: [{T: T17}], fails: [{T: T26}]}
  Log: {works: [{T: float32}], fails: [{T: T19}]}
  Log1p: {works: [{T: float32}], fails: [{T: T19}]}
  LogSoftmax: {works: [{T: float32}], fails: [{T: T7}]}
  MatMul: {works: [{T: T8}], fails: [{T: T9}]}
  Max: {works: [{T: T2}], fails: [{T: T27}]}
  MaxPool: {works: [{T: float32}], fails: [{T: T28}]}
  MaxPoolGrad: {fails: [{T: T29}]}
  Maximum: {works: [{T: T2}], fails: [{T: T27}]}
  Mean: {works: [{T: T2}], fails: [{T: T3}]}
  Min: {works: [{T: T17}], fails: [{T: T26}]}
  Minimum: {works: [{T: T17}], fails: [{T: T26}]}
  Mul: {works: [{T: T30}], fails: [{T: T27}]}
  Neg: {works: [{T: T2}], fails: [{T: T3}]}
  NotEqual: {works: [{T: T20}], fails: [{T: T18}]}
  OneHot: {works: [{T: T25, TI: T24}], fails: [{T: T19, TI: T24}]}
  OnesLike: {works: [{T: T11}], fails: [{T: T7}]}
  Pack: {works: [{T: T13}], fails: [{T: T14}]}
  Pad: {works: [{T: T20}], fails: [{T: T18}]}
  Pow: {works: [{T: T0}], fails: [{T: T31}]}
  Prod: {works: [{T: T17}], fails: [{T: T18}]}
  RealDiv: {works: [{T: T8}], fails: [{T: T14}]}
  Reciprocal: {works: [{T: T8}], fails: [{T: T14}]}
  Relu: {works: [{T: T17}], fails: [{T: T26}]}
  Relu6: {works: [{T: float32}], fails: [{T: T28}]}
  ReluGrad: {fails: [{T: T29}]}
  Reshape: {works: [{T: T12}]}
  ReverseV2: {works: [{T: T20}], fails: [{T: T18}]}
  Round: {works: [{T: float32}], fails: [{T: T32}]}
  Rsqrt: {works: [{T: float32}], fails: [{T: T19}]}
  SelectV2: {works: [{T: T13}], fails: [{T: T14}]}
  Selu: {works: [{T: float32}], fails: [{T: T7}]}
  Sigmoid: {works: [{T: float32}], fails: [{T: T19}]}
  SigmoidGrad: {works: [{T: float32}], crashes: [{T: T19}]}
  Sign: {works: [{T: T33}], fails: [{T: T34}]}
  Sin: {works: [{T: T8}], fails: [{T: T14}]}
  Slice: {works: [{T: T13}], fails: [{T: T14}]}
  Softmax: {works: [{T: T8}], fails: [{T: float64}]}
  Softplus: {works: [{T: float32}], fails: [{T: T7}]}
  SparseSoftmaxCrossEntropyWithLogits: {works: [{T: float32, Tlabels: T24}], fails: [{T: T7, Tlabels: T24}]}
  Split: {works: [{T: T22}], fails: [{T: T35}]}
  Sqrt: {works: [{T: float32}], fails: [{T: T19}]}
  Square: {works: [{T: T30}], fails: [{T: T27}]}
  SquaredDifference: {works: [{T: T2}], fails: [{T: T14}]}
  Squeeze: {works: [{T: T12}]}
  StridedSlice: {works: [{T: T13}], fails: [{T: T14}]}
  Sub: {works: [{T: T2}], fails: [{T: T3}]}
  Sum: {works: [{T: T2}], fails: [{T: T3}]}
  Tanh: {works: [{T: T8}], fails: [{T: T14}]}
  TanhGrad: {works: [{T: T8}], fails: [{T: T14}]}
  Tile: {works: [{T: T20}], fails: [{T: T18}]}
  TopKV2: {works: [{T: T23}], fails: [{T: T7}]}
  Transpose: {works: [{T: T13}], fails: [{T: T14}]}
  Unpack: {works: [{T: T36}], fails: [{T: T37}]}
  UnsortedSegmentSum: {works: [{T: T0, Tindices: T24}], fails: [{T: T31, Tindices: T24}]}
  ZerosLike: {works: [{T: T11}], fails: [{T: T7}]}
