#!/bin/sh
# Computes llama.cpp's importance matrix, and quantizes a model to 4 bits with it.
# Usage: sh with_llama_imatrix.sh MODEL MODEL.gguf SOURCE OUTPUT
set -eu
mkdir -p "$4"

# Full rows become the chunks of llama-imatrix, one each. A real run takes about 128 of 2,048.
table=$(calibfeed prepare "$3" --tokenizer "$1" --num-samples 16 --seq-len 256 --fit pack)
calibfeed export "$table" "$4/rows.txt"
llama-imatrix -m "$2" -f "$4/rows.txt" --parse-special -c 256 -o "$4/imatrix.gguf"
llama-quantize --imatrix "$4/imatrix.gguf" "$2" "$4/model.gguf" IQ4_NL
