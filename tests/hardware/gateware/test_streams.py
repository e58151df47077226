import numpy as np
from amaranth.sim import Simulator

from hwgen.hardware.gateware.streams import PipelinedFifo


def test_a_pipelined_fifo_fills_drains_and_keeps_its_order():
    fifo, generator = PipelinedFifo(12, 5), np.random.default_rng(0)
    received, levels = [], []

    async def exchange_beats(context):
        sent_count = 0
        # (valid, ready) probabilities that fill it, drain it, mix both, and stream at full rate.
        for probabilities in ((1, 0), (0.2, 1), (0.6, 0.5), (1, 0.3), (0, 1), (1, 1), (0, 1)):
            for _ in range(60):
                valid, ready = (int(flag) for flag in generator.random(2) < probabilities)
                context.set(fifo.i.valid, valid)
                context.set(fifo.i.payload, sent_count)
                context.set(fifo.o.ready, ready)
                sent_count += valid and context.get(fifo.i.ready)
                if ready and context.get(fifo.o.valid):
                    received.append(context.get(fifo.o.payload))
                await context.tick()
            levels.append((sent_count, len(received)))

    simulator = Simulator(fifo)
    simulator.add_clock(1e-6)
    simulator.add_testbench(exchange_beats)
    simulator.run()
    assert 5 <= levels[0][0] < 60
    assert levels[5][0] - levels[4][0] == 60
    assert received == list(range(levels[-1][0]))
