// What the indexer's scoring and choosing share. They take a slab of a step's rows, so that the scores fit.
#pragma once
#include "history.cuh"

struct Arguments {
    Rows queries, weights, scores;
    const Token* tokens;
    History history;
    Selection selection;
    u32 first_row, unused;
};
