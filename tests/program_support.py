"""Models and their inputs as the solvers take them, made without R."""

import ast

import numpy as np
import pandas as pd

from covstep.adapter import Column
from covstep_nlmixr2.model.regimen import Regimen
from covstep_nlmixr2.solve.program import Program
from covstep_nlmixr2.solve.values import Values

OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.USub: "-", ast.Gt: ">"}


def tree(node):
    """What `as_tree` in R gives."""
    match node:
        case str():
            return tree(ast.parse(node, mode="eval").body)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return [OPERATORS[type(op)], tree(left), tree(right)]
        case ast.UnaryOp(op, operand):
            return [OPERATORS[type(op)], tree(operand)]
        case ast.Call(function, arguments):
            return [function.id, *map(tree, arguments)]
    return node.id if isinstance(node, ast.Name) else float(node.value)


def program_of(lines):
    code = [["<-", line[0], tree(line[1])] if isinstance(line, tuple) else line for line in lines]
    states = [line[1][5:-1] for line in code if line[0] == "<-" and line[1].startswith("d/dt")]
    return Program([*code, ["<-", "covstep.f", "y"]], states, ["f"])


def values_of(program, data, nocb, inputs=None):
    columns = {name: Column(data[name].to_numpy(float)) for name in data}
    subjects = pd.factorize(data["ID"])[0]
    inputs = np.zeros((1, 0, subjects[-1] + 1)) if inputs is None else inputs
    covariates = {name: column.values for name, column in columns.items()}
    return Values(Regimen.read(columns, subjects, program.states), covariates, inputs, {}, nocb)
