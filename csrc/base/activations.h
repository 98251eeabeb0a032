// The activation functions and their constants, as plain macros, so that GLSL can read them too.
#ifndef LC_ACTIVATIONS_H
#define LC_ACTIVATIONS_H

// clang-format off
#define LC_ACTIVATION_LIST(X)                                                                      \
    X(LC_IDENTITY, 0) X(LC_SILU, 1) X(LC_GELU, 2) X(LC_GELU_TANH, 3) X(LC_RELU, 4) X(LC_TANH, 5)   \
    X(LC_SIGMOID, 6) X(LC_RELU_SQUARED, 7)
// clang-format on

// Both GELUs are x * sigmoid(x * P(x^2)), with P's coefficients listed highest power first. The fit
// for the exact GELU is within 1e-7 of it. x^2 is clamped to LC_GELU_LIMIT, where the sigmoid is
// already 0 or 1.
#define LC_GELU_LIMIT 32.f
#define LC_GELU_TERMS 7
#define LC_GELU_COEFFICIENTS                                                                       \
    3.60656505e-9f, -2.66804136e-7f, 7.9390984e-6f, -1.10509085e-4f, -6.60499936e-5f,              \
        0.0726679936f, 1.59576893f
#define LC_GELU_TANH_COEFFICIENTS 0.0713548163f, 1.59576912f

#endif
