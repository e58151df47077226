"""From an integer network to RTL: boards, planner, gateware, shells and HDL writers."""
