"""Limited dependent variables, simultaneous equations, auctions and economic time series."""

import jax.numpy as jnp
import numpy as np
from jax import lax, random
from scipy import special, stats

from tests.textbook.case import likelihood

X = np.column_stack([np.ones(5), [-1.3, -0.5, 0.2, 0.8, 1.6]])
Z = np.column_stack([np.ones(5), [0.4, -1.1, 1.3, -0.2, 0.7]])


def tobit_terms(y, beta, sigma):
    return np.where(y > 0, stats.norm.logpdf(y, X @ beta, sigma), stats.norm.logcdf(-X @ beta / sigma))


@likelihood(tobit_terms, np.array([0.4, 0.9]), 1.2, impossible=[[0.0, 1.0, -1.0, 0.0, 2.0]])
def tobit_spending_on_durables(key, beta, sigma):
    return jnp.maximum(0.0, X @ beta + sigma * random.normal(key, (5,)))


def heckman_terms(y, beta, gamma, sigma, rho):
    works, wage = y
    e = (wage - X @ beta) / sigma
    selected = stats.norm.logcdf((Z @ gamma + rho * e) / np.sqrt(1 - rho**2))
    seen = stats.norm.logpdf(e) - np.log(sigma) + selected
    return np.where(works, seen, stats.norm.logcdf(-Z @ gamma))


@likelihood(heckman_terms, np.array([2.0, 0.5]), np.array([0.3, 0.8]), 0.6, 0.5)
def heckman_selected_wages(key, beta, gamma, sigma, rho):
    cov = jnp.array([[1.0, rho * sigma], [rho * sigma, sigma**2]])
    errors = random.multivariate_normal(key, jnp.zeros(2), cov, (5,))
    works = Z @ gamma + errors[:, 0] > 0
    return works, jnp.where(works, X @ beta + errors[:, 1], 0.0)


def frontier_terms(y, beta, noise, slack):
    return stats.skewnorm.logpdf(y, -slack / noise, X @ beta, np.hypot(noise, slack))


@likelihood(frontier_terms, np.array([1.0, 0.6]), 0.2, 0.4)
def stochastic_production_frontier(key, beta, noise, slack):
    v, u = random.normal(key, (2, 5))
    return X @ beta + noise * v - slack * jnp.abs(u)


@likelihood(
    lambda y, quality, alpha: special.log_softmax(quality - alpha * np.array([1.0, 2.5, 4.0]))[y],
    np.array([0.2, 1.1, 1.7]),
    0.5,
)
def mcfadden_travel_mode_choices(key, quality, alpha):
    utility = quality - alpha * jnp.array([1.0, 2.5, 4.0]) + random.gumbel(key, (6, 3))
    return utility.argmax(axis=-1)


def garch_terms(y, omega, alpha, beta):
    variance = [omega / (1 - alpha - beta)]
    for r in y[:-1]:
        variance.append(omega + alpha * r**2 + beta * variance[-1])
    return stats.t.logpdf(y, 6, scale=np.sqrt(np.array(variance) * 4 / 6))


@likelihood(garch_terms, 0.1, 0.12, 0.8)
def garch_returns_with_fat_tails(key, omega, alpha, beta):
    def day(variance, z):
        r = jnp.sqrt(variance) * z
        return omega + alpha * r**2 + beta * variance, r

    return lax.scan(day, omega / (1 - alpha - beta), random.t(key, 6.0, (10,)) * jnp.sqrt(4 / 6))[1]


def moving_average_terms(y, mean, theta, sigma):
    cov = (1 + theta**2) * np.eye(8) + theta * (np.eye(8, k=1) + np.eye(8, k=-1))
    return stats.multivariate_normal.logpdf(y, np.full(8, mean), sigma**2 * cov)


@likelihood(moving_average_terms, 0.2, -0.6, 0.9)
def moving_average_inflation_changes(key, mean, theta, sigma):
    e = sigma * random.normal(key, (9,))
    return mean + e[1:] + theta * e[:-1]


def market_terms(y, demand, supply, sd):
    price, quantity = y
    return (
        stats.norm.logpdf(quantity, demand[0] - demand[1] * price + X[:, 1], sd[0]),
        stats.norm.logpdf(quantity, supply[0] + supply[1] * price + Z[:, 1], sd[1]),
        5 * np.log(demand[1] + supply[1]),
    )


@likelihood(market_terms, np.array([10.0, 1.2]), np.array([2.0, 0.7]), np.array([0.5, 0.8]))
def supply_and_demand_equilibrium(key, demand, supply, sd):
    k_demand, k_supply = random.split(key)
    wanted = demand[0] + X[:, 1] + sd[0] * random.normal(k_demand, (5,))
    offered = supply[0] + Z[:, 1] + sd[1] * random.normal(k_supply, (5,))
    price = (wanted - offered) / (demand[1] + supply[1])
    return price, offered + supply[1] * price


def auction_terms(y, mu, sigma):
    value = stats.lognorm(sigma, scale=np.exp(mu))
    return np.log(30) + 4 * value.logcdf(y) + value.logsf(y) + value.logpdf(y)


@likelihood(auction_terms, 3.0, 0.4)
def second_price_auction_revenues(key, mu, sigma):
    values = jnp.exp(mu + sigma * random.normal(key, (3, 6)))
    return lax.top_k(values, 2)[0][:, 1]


def search_terms(y, arrival, mu, sigma, floor):
    offers = stats.lognorm(sigma, scale=np.exp(mu))
    return np.log(arrival) - arrival * offers.sf(floor) * y["spell"] + offers.logpdf(y["wage"])


@likelihood(search_terms, 0.8, 2.5, 0.4, 13.0, impossible=[{"spell": 1.0, "wage": 10.0}])
def job_search_with_a_reservation_wage(key, arrival, mu, sigma, floor):
    def next_offer(state):
        k, k_wait, k_wage = random.split(state[0], 3)
        wait = random.exponential(k_wait) / arrival
        return k, state[1] + wait, jnp.exp(mu + sigma * random.normal(k_wage))

    _, spell, wage = lax.while_loop(lambda state: state[2] < floor, next_offer, (key, 0.0, 0.0))
    return {"spell": spell, "wage": wage}


def roy_terms(y, means, sds):
    sector, wage = y
    beats_other = stats.norm.logcdf(wage, means[1 - sector], sds[1 - sector])
    return stats.norm.logpdf(wage, means[sector], sds[sector]) + beats_other


@likelihood(roy_terms, np.array([2.0, 2.2]), np.array([0.3, 0.7]))
def roy_choice_of_sector(key, means, sds):
    offers = means + sds * random.normal(key, (4, 2))
    sector = jnp.argmax(offers, axis=1)
    return sector, offers[jnp.arange(4), sector]


def panel_terms(y, beta, between, within):
    return stats.multivariate_normal.logpdf(y, X @ beta, between**2 + within**2 * np.eye(5))


@likelihood(panel_terms, np.array([1.0, -0.4]), 0.8, 0.5)
def random_effects_panel_of_firms(key, beta, between, within):
    k_firm, k_year = random.split(key)
    return X @ beta + between * random.normal(k_firm, (3, 1)) + within * random.normal(k_year, (3, 5))


def merton_terms(y, mu, sigma, lam, jump):
    n = np.arange(50)[:, None]
    given = stats.norm.logpdf(y, mu + n * jump[0], np.sqrt(sigma**2 + n * jump[1] ** 2))
    return special.logsumexp(stats.poisson.logpmf(n, lam) + given, axis=0)


@likelihood(merton_terms, 0.05, 0.15, 0.7, np.array([-0.1, 0.25]))
def merton_jump_diffusion_returns(key, mu, sigma, lam, jump):
    k_diffuse, k_count, k_size = random.split(key, 3)
    n = random.poisson(k_count, lam, (4,))
    jumps = n * jump[0] + jnp.sqrt(n) * jump[1] * random.normal(k_size, (4,))
    return mu + sigma * random.normal(k_diffuse, (4,)) + jumps


NEIGHBOURS = (np.roll(np.eye(5), 1, axis=1) + np.roll(np.eye(5), -1, axis=1)) / 2


def spatial_lag_terms(y, beta, rho, sigma):
    a = np.eye(5) - rho * NEIGHBOURS
    return stats.norm.logpdf(a @ y, X @ beta, sigma), np.linalg.slogdet(a)[1]


@likelihood(spatial_lag_terms, np.array([1.5, 0.7]), 0.45, 0.6)
def spatial_lag_house_prices(key, beta, rho, sigma):
    return jnp.linalg.solve(jnp.eye(5) - rho * NEIGHBOURS, X @ beta + sigma * random.normal(key, (5,)))
