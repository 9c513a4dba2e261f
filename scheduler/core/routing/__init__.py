"""Which generation gets a request, and each of its steps, calls and pieces.

A `Route` says where requests for one model go at one moment. A request keeps the `RouteTable` that
it arrived under, so it finds the same routes however long it lasts, and one *turn*, a number that
decides every canary's split for it. `Ties` knows which models use which. `Diversions` lets a
rollout or a `stop_first` reload take a request before the model does.
"""
