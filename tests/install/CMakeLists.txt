cmake_minimum_required(VERSION 3.18)
project(chat CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(tenon 0.1 REQUIRED)
add_executable(chat_shared chat.cpp)
target_link_libraries(chat_shared tenon::tenon)

add_executable(chat_static chat.cpp)
target_link_libraries(chat_static tenon::static)
