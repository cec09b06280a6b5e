
R
P
64
:


server"
:


server":


server""È
xÂ
:


server":§
f
R
P
64
:


server"
:


server":


server"
generic_divide=
64
:


server"
:


server"2
x