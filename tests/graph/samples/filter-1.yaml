format: fedra.filter/1
all:
- any:
  - op: [Cos, Sin]
  - dtype: int32
- not:
    name: [body/b]
- prefix: [body/]
