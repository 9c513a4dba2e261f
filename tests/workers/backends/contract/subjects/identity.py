from tests.workers.backends.contract.blueprints import Ability, Subject

SUBJECT = Subject(
    "identity",
    'backend: "identity"',
    lambda blueprint: {"1/empty": ""},
    lacks=dict.fromkeys(
        set(Ability) - {Ability.ECHOES, Ability.EMPTY}, "it has no model, and only copies inputs"
    ),
)
