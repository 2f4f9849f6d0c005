"""`serve.command`: any program that speaks HTTP, as a deployment.

deployment.py   the deployment's class, and the methods that handles call
process.py      starting, watching and stopping the program
http.py         passing HTTP requests to it
websocket.py    passing WebSockets to it
"""
