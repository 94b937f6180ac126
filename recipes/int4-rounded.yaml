description: 4-bit weights rounded to nearest, without GPTQ. Needs no data, and is less faithful than int4.
extends: int4
options: {feedback: false, fifth_bit: false}
expect: [cosine>=0.85, kl<=1, correlation>=0.85]
