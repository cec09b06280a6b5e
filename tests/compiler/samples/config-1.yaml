format: fedra.compiler.config/1
skip: [constant_folding]
quantize:
  activations: {bits: 8, method: kl, symmetric: true, signed: true}
  outputs: null
  weight_bits: 8
  weight_scales: tensor
  tile: null
transforms:
- filter: {prefix: [head/]}
  quantize:
    outputs: {bits: 10, signed: false}
    weight_scales: tile
    tile: [64, 32]
- filter: {op: [Relu]}
  function: leaky
leave_alone:
  any:
  - op: [Softmax]
  - name: [first]
float_type: float16
bins: 1024
ignore_empty: true
debug_dir: debug
