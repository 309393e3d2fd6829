import pytest
import torch

from kvq_plugin.fit import solver
from kvq_plugin.fit.solver import Problem


def random_problem(size, heads=2):
    """As in real heads, the eigenvalues span four decades, and Q's directions are not K's."""

    def moments():
        rotation = torch.linalg.qr(torch.randn(heads, size, size, dtype=torch.float64)).Q
        return rotation * torch.logspace(-2, 2, size, dtype=torch.float64) @ rotation.mT

    query, key = moments(), moments()
    return Problem(query, key, key / 2)


def solved(problem, **options):
    start = solver.starting_matrix(problem.key.shape[-1]).expand_as(problem.key)
    return start, solver.minimise(problem, start, **options)


def error(problem, mixing):
    return solver._evaluate(problem.mixed(mixing)).error.flatten()


@pytest.mark.parametrize("size", [32, 80, 128, 256])
def test_converges_at_every_head_size(size):
    problem = random_problem(size)
    start, mixing = solved(problem)
    reached = error(problem, mixing)
    assert (reached < 0.6 * error(problem, start)).all()
    # The tail is slow at any size, and gains less than the noise of a model's KL.
    assert (reached < 1.15 * error(problem, solver.minimise(problem, mixing))).all()


@pytest.mark.parametrize("size", [128, 256])
def test_no_step_raises_the_error(size):
    problem = random_problem(size)
    errors = torch.stack([error(problem, solved(problem, iterations=n)[1]) for n in range(5)])
    assert (errors.diff(dim=0) <= 1e-5 * errors[0]).all()


def test_the_units_of_q_and_k_do_not_matter():
    query, key, spread = problem = random_problem(64)
    rescaled = Problem(query * 2**20, key / 2**14, spread / 2**14)
    torch.testing.assert_close(solved(rescaled)[1], solved(problem)[1])


def test_a_head_without_a_solution_keeps_its_start_and_leaves_the_others_alone():
    problem = random_problem(32)
    start, whole = solved(problem)
    problem.query[0] = -problem.query[0]
    mixing = solved(problem)[1]
    assert mixing[0].equal(start[0])
    assert mixing[1].equal(whole[1])


def test_the_gradient_is_autograds():
    problem, step = random_problem(32), torch.zeros(2, 32, 32, dtype=torch.float64)
    error(problem, torch.eye(32) + step.requires_grad_()).log().sum().backward()
    torch.testing.assert_close(solver._evaluate(problem).gradient, step.grad)
