"""`hwgen verify --formal`."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from hwgen.builds.report.build_report import refresh_build_report
from hwgen.builds.results import store_result
from hwgen.builds.verification.formal.obligations import list_obligations
from hwgen.builds.verification.formal.provers import Proof, prove_obligation
from hwgen.errors import HwgenError
from hwgen.progress import progress
from hwgen_common.formats.manifest import read_manifest
from hwgen_sim.design import check_files


@dataclass(frozen=True)
class FormalVerification:
    proved: int
    failed: int
    proofs: list[Proof]


class ProofFailure(HwgenError):
    """A block violates a property. `verification` has the outcome of every proof."""

    def __init__(self, verification: FormalVerification) -> None:
        first = next(proof for proof in verification.proofs if proof.failure)
        super().__init__(f"the {first.block} proof of {first.module} fails: {first.failure}")
        self.verification = verification


def verify_formally(build_directory: Path) -> FormalVerification:
    """Prove every obligation of the build, and raise `ProofFailure` if any fails."""
    manifest = read_manifest(build_directory)
    check_files(build_directory, manifest)
    obligations = list(list_obligations(build_directory, manifest))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = pool.map(prove_obligation, obligations)
        proofs = list(progress(outcomes, "proving", total=len(obligations)))
    failure_count = sum(proof.failure is not None for proof in proofs)
    verification = FormalVerification(len(proofs) - failure_count, failure_count, proofs)
    if store_result(build_directory, manifest, "formal", verification):
        refresh_build_report(build_directory)
    if failure_count:
        raise ProofFailure(verification)
    return verification
