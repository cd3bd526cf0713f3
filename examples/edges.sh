#!/bin/sh
# edges.py, from curl: sh examples/edges.sh [URL]
curl --silent --show-error --fail-with-body "${1:-http://localhost:8000}/v1/pipeline" -d '{
  "steps": [
    {"name": "parsed", "op": "parse_examples",
     "records": ["Ch8KHQoFaW1hZ2USFAoSChAAAP//AAD//wAA//8AAAAA"],
     "features": {"image": {"dtype": "uint8", "shape": [4, 4, 1], "decode": "raw"}}},
    {"name": "floats", "op": "cast", "input": {"from": "parsed/features/image"}, "dtype": "float32"},
    {"name": "unit", "op": "affine", "input": {"from": "floats"}, "scale": 0.00392156862745098},
    {"name": "across", "op": "conv", "input": {"from": "unit"},
     "filter": {"dtype": "float32", "shape": [3, 3, 1, 1], "data": [-1, 0, 1, -2, 0, 2, -1, 0, 1]}},
    {"name": "down", "op": "conv", "input": {"from": "unit"},
     "filter": {"dtype": "float32", "shape": [3, 3, 1, 1], "data": [-1, -2, -1, 0, 0, 0, 1, 2, 1]}},
    {"name": "both", "op": "concat", "inputs": [{"from": "across"}, {"from": "down"}], "axis": -1},
    {"name": "edges", "op": "round", "input": {"from": "both"}}
  ],
  "outputs": ["edges"]
}'
