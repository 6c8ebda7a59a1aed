"""Barriers for part of a block, and threads that meet at different instructions."""

import contextlib

import pytest
import torch

from kernfuzz.simulator.report import Stopped

# `fault` is an argument, so that one compilation serves both twins.
HEAD = """
#define ASM(text, ...) asm volatile(text __VA_ARGS__ : "memory")
__device__ int at(const void* p) { return __cvta_generic_to_shared(p); }
__device__ void start(long long* b, int n) {
    ASM("mbarrier.init.shared.b64 [%0], %1;", :: "r"(at(b)), "r"(n)); }
__device__ void arrive(long long* b) { ASM("mbarrier.arrive.shared.b64 _, [%0];", :: "r"(at(b))); }
__device__ void wait(long long* b, int parity) { int done; do ASM(
    "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }",
    : "=r"(done) : "r"(at(b)), "r"(parity)); while (!done); }
__global__ void k(const int* x, int* y, int fault) {
    int t = threadIdx.x, lane = t % 32, warp = t / 32; y += 32 * blockIdx.x;
    __shared__ int s[96]; __shared__ long long b[2];
"""
# The body, which puts x in reverse into each block's y, and the symptoms of faults 1, 2 and so on.
TWINS = {
    "a producer and a consumer": (
        """if (!t) start(b, 1 + (fault == 4)), start(b + 1, 32);
        if (fault != 5) __syncthreads();
        for (int i = 0; i < 3; ++i)
            if (warp == 0) {
                if (i && fault != 1) wait(b + 1, ~i & 1);
                s[lane] = x[lane] + 2 - i;
                if (fault != 2) __syncwarp();
                if (!lane) arrive(b);
                if (fault == 3) s[lane] = 7;
            } else if (warp == 1) { wait(b, i & 1); y[lane] = s[31 - lane]; arrive(b + 1); }""",
        ["race", "race", "race", "stuck", "race"],
    ),
    "quarters of a warp, and a relay between them": (
        """if (warp) return;
        s[lane] = x[lane];
        __syncwarp(0xFFu << (lane & 24));
        if (fault != 1) __syncwarp(0x01010101u << lane % 8);
        if (fault == 1) __syncwarp(0xFFFFu << (lane & 16));
        y[lane] = s[31 - lane];""",
        ["race"],
    ),
    "a relay through a third warp": (
        """if (t < 2) start(b + t, 32);
        __syncthreads();
        if (warp == 0) { s[lane] = x[lane]; arrive(b); }
        if (warp == 1) { if (!fault) wait(b, 0); arrive(b + 1); }
        if (warp == 2) { wait(b + 1, 0); y[lane] = s[31 - lane]; }""",
        ["race"],
    ),
    "copies that arrive when they land": (
        """if (!t) start(b, 32);
        __syncthreads();
        if (warp == 0) {
            ASM("cp.async.ca.shared.global [%0], [%1], 4;", :: "r"(at(s + t)), "l"(x + t));
            if (fault == 1) arrive(b);
            else ASM("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", :: "r"(at(b)));
        }
        if (warp == 1) { if (fault != 2) wait(b, 0); y[lane] = s[31 - lane]; }""",
        ["race", "race"],
    ),
    "a stage that is filled again before it is read": (
        """for (int i = 0; i < 2; ++i) if (!warp) ASM(
            "cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;",
            :: "r"(at(s + t + 32 * i * !fault)), "l"(x + (t ^ i)));
        ASM("cp.async.wait_group 1;", ::); __syncthreads();
        if (!warp) y[t] = s[31 - t];
        __syncthreads(); ASM("cp.async.wait_all;", ::);""",
        ["race"],
    ),
    "a warp that drops out": (
        """if (!t) start(b, 96);
        __syncthreads();
        if (warp == 2) { if (fault) arrive(b);
            else ASM("mbarrier.arrive_drop.shared.b64 _, [%0];", :: "r"(at(b))); return; }
        for (int i = 0; i < 2; ++i) { if (i && !warp) s[t] = x[t]; arrive(b); wait(b, i); }
        if (warp) y[lane] = s[31 - lane];""",
        ["stuck"],
    ),
    "a barrier for two warps of three": (
        """if (warp == (fault == 1 ? 2 : 0)) s[lane] = x[lane];
        if (warp == 0) { ASM("bar.arrive 1, 64;", ::); if (fault == 2) s[lane] = -1; }
        if (warp == 1) { ASM("bar.sync 1, 64;", ::); y[lane] = s[31 - lane]; }""",
        ["race", "race"],
    ),
    "shuffles in both arms": (
        """if (warp) return;
        if (lane < 16) ASM("shfl.sync.bfly.b32 %0, %1, 31, 31, -1; // low", : "=r"(t) : "r"(x[t]));
        else ASM("shfl.sync.idx.b32 %0, %0, 16, 31, 0xFFFF0000;", : "+r"(warp) :);
        if (lane >= 16) ASM("shfl.sync.bfly.b32 %0, %1, 31, 31, %2;", : "=r"(t) : "r"(x[t]), "r"(~fault));
        y[lane] = t;""",
        ["stuck"],
    ),
    "a warp's barrier that waits for one with another mask": (
        """if (warp) return;
        if (lane < 16) { ASM("bar.warp.sync -1; // low", ::);
            y[lane] = s[31 - lane]; y[31 - lane] = x[lane]; }
        else { __syncwarp(0xFFFF0000); if (!fault) s[lane] = x[lane];
            __syncwarp(); if (fault) s[lane] = 1; }""",
        ["race"],
    ),
}


def run(cuda, body, fault, schedule=0):
    x, y = torch.arange(100, 132, dtype=torch.int32), torch.zeros(3, 32, dtype=torch.int32)
    with contextlib.suppress(*[Stopped] * bool(fault)):
        cuda(f"{HEAD} {body} }}", 3, 96, x, y, fault, schedule=schedule)
    return cuda.watch, y.eq(x.flip(0)).all()


@pytest.mark.parametrize("name", TWINS)
def test_a_meeting_orders_only_those_who_take_part(cuda, name):
    body, symptoms = TWINS[name]
    for schedule in range(3):
        watch, right = run(cuda, body, 0, schedule)
        assert right and (watch.faults, watch.hints) == ([], [])
        for fault, symptom in enumerate(symptoms, 1):
            assert symptom in [each.symptom for each in run(cuda, body, fault, schedule)[0].faults], fault


def test_whole_warps_meet_at_barriers_in_both_arms_with_a_warning(cuda):
    body = """for (int i = 0; i < x[0] - 98; ++i) {
        if (t < 32 + fault) { s[t] = x[lane]; ASM("bar.sync 0; // first", ::); }
        else { ASM("bar.sync 0; // second", ::); if (warp == 1) y[lane] = s[31 - lane]; }
        __syncthreads(); }"""
    watch, right = run(cuda, body, 0)
    (warning,) = watch.warnings
    assert right and not watch.faults and "meet at different barriers" in warning
    assert run(cuda, body, 1)[0].faults[0].symptom == "stuck"
