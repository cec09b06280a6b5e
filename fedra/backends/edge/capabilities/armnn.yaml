format: fedra.capabilities/1
backend: armnn
versions: {armnn: 22.0.0, tensorflow: 2.22.0}
blocked: []
unprobed: {}
aliases:
  T0: [float16, float32, float64]
  T1: [float16, float64]
ops:
  Abs: {fails: [{T: T0}]}
  AddV2: {works: [{T: float32}], fails: [{T: T1}]}
  AvgPool: {works: [{T: float32}], fails: [{T: T1}]}
  BiasAdd: {works: [{T: float32}], fails: [{T: T1}]}
  ConcatV2: {works: [{T: float32}], fails: [{T: T1}]}
  Conv2D: {works: [{T: float32}], fails: [{T: T1}]}
  Cumsum: {fails: [{T: T0}]}
  DepthwiseConv2dNative: {works: [{T: float32}], fails: [{T: T1}]}
  Exp: {works: [{T: float32}], fails: [{T: T1}]}
  Log: {fails: [{T: T0}]}
  MatMul: {works: [{T: float32}], fails: [{T: T1}]}
  MaxPool: {works: [{T: float32}], fails: [{T: T1}]}
  Maximum: {works: [{T: float32}], fails: [{T: T1}]}
  Mean: {works: [{T: float32}], fails: [{T: T1}]}
  Minimum: {works: [{T: float32}], fails: [{T: T1}]}
  Mul: {works: [{T: float32}], fails: [{T: T1}]}
  Pad: {works: [{T: float32}], fails: [{T: T1}]}
  RealDiv: {works: [{T: float32}], fails: [{T: T1}]}
  Relu: {works: [{T: float32}], fails: [{T: T1}]}
  Relu6: {works: [{T: float32}], fails: [{T: T1}]}
  Reshape: {works: [{T: float32}], fails: [{T: T1}]}
  Sigmoid: {works: [{T: float32}], fails: [{T: T1}]}
  Softmax: {works: [{T: float32}], fails: [{T: T1}]}
  Sqrt: {fails: [{T: T0}]}
  Squeeze: {works: [{T: float32}], fails: [{T: T1}]}
  Sub: {works: [{T: float32}], fails: [{T: T1}]}
  Sum: {fails: [{T: T0}]}
  Tanh: {works: [{T: float32}], fails: [{T: T1}]}
  Transpose: {works: [{T: float32}], fails: [{T: T1}]}
