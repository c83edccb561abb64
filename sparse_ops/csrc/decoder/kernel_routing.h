// routing.py's choice of experts for one token, and the sum of their outputs.

void route(const float* logits, Index experts, Index chosen, Index among, float* routes) {
    float best[MAX_EXPERTS], fixed[MAX_EXPERTS];
    // An insertion sort of the best so far. Only a larger logit overtakes, so of two equal ones the first stays ahead.
    for (Index expert = 0; expert < experts; expert++) {
        Index place = lesser(expert, chosen);
        for (; place > 0 && logits[expert] > best[place - 1]; place--)
            if (place < chosen) best[place] = best[place - 1], routes[place] = routes[place - 1];
        if (place < chosen) best[place] = logits[expert], routes[place] = float(expert);
    }
    auto fix = [&](const float* from, Index count) {
        FixedSum total;
        for (Index i = 0; i < count; i += LANES) {
            const Floats e = exp_nonpositive(load_some(from + i, count - i) - best[0]) * FIXED_ONE;
            total.add(counting<Ints, LANES>() < int32_t(count - i) ? e : Floats{});
            store(fixed + i, e);
        }
        return total.total();
    };
    const float whole = among == chosen ? 0 : fix(logits, experts), own = fix(best, chosen);
    for (Index i = 0; i < chosen; i += LANES)
        store_some(routes + chosen + i, flush(load<Floats>(fixed + i) / (among == chosen ? own : whole)), chosen - i);
}

void mix(const float* x, Index n, const float* shares, Index chosen, float* y) {
    for (Index i = 0; i < n; i += LANES) {
        Floats total = flush(load_some(x + i, n - i) * shares[0]);
        for (Index j = 1; j < chosen; j++) total = flush(total + flush(load_some(x + j * n + i, n - i) * shares[j]));
        store_some(y + i, total, n - i);
    }
}
