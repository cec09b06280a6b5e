format: fedra.capabilities/1
backend: xla
versions: {jax: 0.10.2}
blocked: [Erf]
unprobed: {Unique: there are no sample inputs for it}
aliases:
  T0: [int32, int64]
ops:
  Cast: {works: [{DstT: float32, SrcT: T0}], wrong: [{DstT: T0, SrcT: float64}]}
  Neg: {works: [{T: float32}], fails: [{T: T0}], crashes: [{T: int8}]}
